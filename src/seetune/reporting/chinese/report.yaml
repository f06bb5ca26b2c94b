# The parts of the report that the local page shows too.

# Rows
", ": ，
"{n} rows": "{n} 行"
"{n} held-out rows": "{n} 个留出行"
"{n} pictures": "{n} 张图片"
"{n} tokens": "{n} 个 token"
"{rows}, {n} of which the model was trained on": "{rows}，其中 {n} 行参与过训练"
"{rows}, with {pictures} that the model was trained on": "{rows}，其中 {pictures}参与过训练"
"{rows}, with answers cut off at {tokens}": "{rows}，回答在 {tokens} 处被截断"
"{rows} ({source})": "{rows}（{source}）"
the rows split off from {name}: 从 {name} 划分出的行
drawn from {name}: 抽取自 {name}
split off from {name}: 划分自 {name}
"{file} row {row}": "{file} 第 {row} 行"

# The verdict
Did it learn to see?: 它学会看图了吗？
Did it learn?: 它学会了吗？
Yes.: 是。
No.: 否。
Not proven.: 尚未证实。
These rows cannot tell.: 无法判断。
These rows cannot show whether the model has learned.: 仅凭这些行无法判断模型是否学会了。
The model has learned to see.: 模型学会了看图。
Nothing shows that the model has learned to see.: 没有证据表明模型学会了看图。
The model beats a constant answer.: 模型胜过了固定回答。
Nothing shows that the model has learned.: 没有证据表明模型学会了。
Its {metric} is {score}, against {controls}.: 按「{metric}」计，它的得分为 {score}，而{controls}。
"{score} for the training rows' best constant answer": 从训练行中选出的最佳固定回答为 {score}
"{score} for the best constant answer": 最佳固定回答为 {score}
"{score} with the pictures shuffled": 打乱图片后为 {score}
"{one} and {other}": "{one}，{other}"
But it was trained on {n} of these rows, and may only know them by heart.: 但其中 {n} 行参与过训练，模型可能只是记住了答案。
These rows have no pictures to shuffle.: 这些行没有可供打乱的图片。
"{n} distinct answers": "{n} 种不同的回答"
The model gives {answers} to {rows}.: 模型对 {rows}给出了 {answers}。
"{metric} on {rows}. The whiskers are 95% intervals.": "{metric}，基于 {rows}。误差线为 95% 置信区间。"
The dashed line is the most that a control scores.: 虚线是对照的最高得分。
Base: 基座模型
Tuned: 微调模型
Constant answer: 固定回答
Shuffled pictures: 打乱图片
this model: 本模型
before tuning: 微调之前
the same for every row: 每一行都给同一个回答
tuned, on wrong pictures: 微调模型，看错配的图片

# Tables of scores
On {rows}: 基于 {rows}
With another {keys} than the run's own.: 所用的 {keys} 与这次运行自己的不同。
Metric: 指标
"{low} to {high}": "{low} 至 {high}"
The 95% intervals are in brackets.: 括号内为 95% 置信区间。
By {kind}: 按{kind}
Class: 类别
Field: 字段
In the labels: 标注中的数量
Precision: 精确率
Recall: 召回率
AP at IoU 0.5: AP（IoU 0.5）
(unnamed): （未命名）
(no class): （无类别）
These are the {most} lowest of {n}. evaluation.json has all.: 这是 {n} 项中得分最低的 {most} 项，全部见 evaluation.json。
Confusion matrix: 混淆矩阵
Each column is an answer of the model.: 每一列是模型的一种回答。
These are the most frequent confusions.: 这些是最常见的混淆。
Answer: 回答
Rows: 行数

# Metrics
Loss: 损失
Token accuracy, teacher-forced: token 准确率（教师强制）
Perplexity: 困惑度
Reward: 奖励
Reward from *: 来自 * 的奖励
Reward of the good answers: 好回答的奖励
Reward of the bad answers: 差回答的奖励
Reward margin: 奖励差
Reward accuracy: 奖励准确率
Chosen answer is the likelier: 被选回答概率更高的比例
KL from the reference model: 与参考模型的 KL 散度
Exact match: 完全匹配
Character error rate: 字符错误率
Box overlap (IoU): 边界框重叠度（IoU）
Answers that stop: 正常结束的回答
VQA accuracy: VQA 准确率
Relaxed accuracy: 宽松准确率
Accuracy: 准确率
Macro F1: 宏平均 F1
Box F1: 边界框 F1
Box precision: 边界框精确率
Box recall: 边界框召回率
mAP at IoU 0.5: mAP（IoU 0.5）
Field F1: 字段 F1
All fields right: 所有字段正确
Valid JSON: 有效的 JSON

# Answers
Picture {n} of the row: 该行的第 {n} 张图片
"{boxes}, solid": "{boxes}（实线）"
"{boxes}, dashed": "{boxes}（虚线）"
Not scored, dotted: 不计分（点线）
A box without a name is {name}.: 未标名称的边界框为 {name}。
right: 正确
wrong: 错误
cut off: 被截断
Label: 标注
Also right: 同样正确
no box, like the label: 与标注一样没有边界框
absent: 缺失
These are {most} of {n} fields, the wrong ones first.: 这是 {n} 个字段中的 {most} 个，错误的在前。
"loss\u00a0{loss}": "损失\u00a0{loss}"
trained on: 参与过训练
Prompt: 提示词
The prompt of all these rows: 这些行共用的提示词
"Boxes: {labelled} in the label, {found} in the answer": 边界框：标注中 {labelled} 个，回答中 {found} 个
and {n} malformed: 另有 {n} 个格式有误
The answer is not valid JSON.: 回答不是有效的 JSON。
The answers as text: 回答原文

# A server's answers
Has serving lost anything?: 部署之后有损失吗？
"{model} at {server}, on {rows}.": "{server} 上的 {model}，基于 {rows}。"
The run has another {keys} than its own.: 这次运行所用的 {keys} 与它自己的不同。
Served: 部署的模型
Difference: 差值
Equal answers: 相同的回答
Prompts of equal length: 长度相同的提示词
unknown: 未知
The 95% intervals are in brackets. That of a difference is from the same draws of the rows for both.:
  括号内为 95% 置信区间。差值的区间来自两者相同的抽样。
"Rows that the server has not answered: {n}": 服务没有回答的行：{n}
"Answers that differ: {n}": 不一致的回答：{n}
Row: 行
Prompt tokens, tuned and served: 提示词 token 数（微调模型与部署的模型）
"{tuned} and {served}": "{tuned} 与 {served}"
evaluation.json has the others.: 其余见 evaluation.json。
