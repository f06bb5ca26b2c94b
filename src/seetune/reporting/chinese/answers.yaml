# The Answers view.

# The heading, and the states without a model
Scores and answers: 得分与回答
Suspect labels: 可疑标注
Ask: 提问
Export: 导出
Another run: 其他运行
Runs with a trained model: 已有训练结果的运行
Its training: 训练过程
What to do with this run: 对这次运行的操作
"{run} holds no trained model.": "{run} 中没有训练好的模型。"
There is no such run: 没有这次运行
No trained model yet: 还没有训练好的模型
"{run} holds no run. It may have been moved or deleted.": "{run} 中没有运行。它可能已被移动或删除。"
See all runs: 查看所有运行
"{run} has not finished. Its scores and answers come here when it has.": "{run} 尚未完成。完成后，得分与回答会显示在这里。"
See how it stands: 查看进展
Ask its newest checkpoint: 向最新的检查点提问
Once a run has finished, you can judge its answers here, ask it about your own pictures, and export it.:
  运行完成后，可以在这里评判它的回答、用自己的图片向它提问，并导出模型。
Start with your data: 从数据开始
Open {run}: 打开 {run}

# Commands
Evaluating: 正在评估
Evaluating the base model: 正在评估基座模型
Evaluating the tuned model: 正在评估微调模型
Auditing the labels: 正在审查标注
Exporting: 正在导出
This run is still training: 这次运行仍在训练
Stop: 停止
The command and its messages: 命令及其输出
You can close this page. The command goes on without it.: 可以关闭此页面，命令会继续执行。
seetune {command} was stopped.: seetune {command} 已停止。
seetune {command} has failed.: seetune {command} 失败了。
Reading the results: 正在读取结果
reading the pictures: 正在读取图片
answering with shuffled pictures: 正在用打乱的图片回答
ranking the rows: 正在为数据行排序
merging: 正在合并
writing the weights: 正在写入权重
loading the result in a fresh process: 正在新进程中加载结果

# Scores and answers
No scores yet: 还没有得分
An evaluation scores the tuned model beside its base and two controls, and lists its answers, worst first.:
  评估会给微调模型、基座模型和两个对照打分，并从最差的开始列出回答。
This run has held no rows out, so name some that it has not seen.: 这次运行没有留出数据，请指定一些它没见过的数据。
A file or folder with labelled rows: 带标注数据的文件或文件夹
Evaluate on the held-out rows: 在留出的行上评估
There is no file or folder {name}.: 找不到文件或文件夹 {name}。
Evaluate: 评估
Evaluations: 各次评估
The base model has not been evaluated on these rows. Beside it, you see what tuning has changed.:
  基座模型还没有在这些行上评估过。与它对比，才能看出微调改变了什么。
Evaluate both models: 评估两个模型
Evaluate on other rows: 在其他数据上评估
Scores of each field: 各字段的得分
Scores of each class: 各类别的得分
Go to the answers: 跳到回答
Open the run's report: 打开这次运行的报告
This run has no report. `seetune report` writes one.: 这次运行没有报告。可以用 `seetune report` 生成。
These rows are plain texts that ask nothing, so there are no answers.: 这些行是不含问题的纯文本，因此没有回答。
Answers, worst first: 回答（最差的在前）
Which rows: 筛选数据行
All: 全部
Not fully right: 不完全正确
Worse than the base: 不如基座模型
"No valid JSON:": 不是有效的 JSON：
The picture is outside the page's folders.: 图片不在此页面可访问的文件夹内。
To see the pictures outside, restart `seetune ui` with `--allow FOLDER`.: 要查看其他位置的图片，请加上 `--allow FOLDER` 重新启动 `seetune ui`。
The picture is no longer there.: 图片已不存在。
The picture cannot be read.: 无法读取图片。

# Suspect labels
Find wrong labels: 找出错误的标注
The tuned model answers all training and held-out rows. Where it is sure of another answer, the label may be wrong. With many rows, this takes a while.:
  微调模型会回答所有训练行和留出行。如果它确信是另一个答案，标注就可能有误。行数较多时需要一些时间。
Audit the labels: 审查标注
Audit again: 重新审查
Labels, the most doubtful first: 标注（最可疑的在前）
Rows that ask the same and have different labels: 问题相同而标注不同的行
In conflict: 相互冲突
Conflict {n}: 冲突 {n}
Doubt {score}: 可疑度 {score}
Tuned model: 微调模型
Doubt orders these rows, and is no probability. Look at a row before you change its label.:
  可疑度只用于排序，并不是概率。修改标注之前，请先查看该行。
No labels to audit: 没有可审查的标注
This run has learned from plain texts, which have no labels.: 这次运行学习的是纯文本，没有标注。
This run has learned from rewards and not from labels, so it cannot judge labels. Its answers are listed with the lowest rewards first.:
  这次运行是从奖励而不是从标注中学习的，因此无法评判标注。它的回答已按奖励从低到高列出。

# Export
Export a standalone model: 导出独立的模型
An export holds all the weights in one folder, and is checked against the trained model.:
  导出会把全部权重放进一个文件夹，并与训练好的模型核对。
New folder: 新文件夹
Format: 格式
For transformers and seetune serve, and for vLLM or SGLang if they know the model.: 用于 transformers 和 seetune serve；若 vLLM 或 SGLang 支持该模型，也可使用。
For llama.cpp and Ollama.: 用于 llama.cpp 和 Ollama。
Choose safetensors or GGUF.: 请选择 safetensors 或 GGUF。
"{name} is taken. Choose a new or empty folder.": "{name} 已被占用。请选择一个新的或空的文件夹。"
Exports of this run: 这次运行的导出
No longer there: 已不存在
Serve it with {engine}: 用 {engine} 部署
It was made by: 生成它的命令
The exports that you make here will be listed, each with the commands that serve it.: 在这里导出的模型会列在此处，并附上部署命令。
