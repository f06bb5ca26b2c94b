# Asking the models, and correcting their answers.
Correct it: 纠正
The right answer: 正确的回答
Save as a row: 保存为数据行
Use the label: 填入标注
Use the model's answer: 填入模型的回答
Corrected: 已纠正
Write boxes as the model does, with x from 0 to {x} and y from 0 to {y}.: 请按模型的写法书写边界框：x 从 0 到 {x}，y 从 0 到 {y}。
Saved as row {row} of {rows} in `{file}`.: 已保存到 `{file}` 的第 {row} 行，共 {rows} 行。
It replaces your earlier correction.: 它取代了你之前的纠正。
How to train with it: 如何用它训练
"Open this run's settings in Train, and set:": 在“训练”中打开这次运行的设置，并改为：
A corrected row then takes the place of its original.: 这样，纠正后的行会取代原来的行。
Corrections always train, so val_size no longer holds their pictures out. In eval_dataset, such a picture scores too well.: 纠正数据总会参与训练，因此 val_size 不再留出它们的图片。这样的图片若在 eval_dataset 中，得分会偏高。
"This command saves the same row:": 这条命令会保存同样的数据行：
Picture: 图片
The chosen picture: 所选的图片
Drop, paste or choose a picture: 拖入、粘贴或选择一张图片
Remove the picture: 移除图片
Up to {n} MB and {pixels} megapixels. It is kept on disk only if you save a row.:
  最大 {n} MB、{pixels} MP。只有保存为数据行时，图片才会写入磁盘。
A browser cannot show this file. It appears with the answers.: 浏览器无法预览这个文件，它会随回答一起显示。
This file is no picture. Choose a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PDF file.:
  这个文件不是图片。请选择 JPEG、PNG、WebP、GIF、BMP、TIFF、AVIF 或 PDF 文件。
This picture is HEIC, which seetune cannot read. Convert it to JPEG or PNG.:
  这张图片是 HEIC 格式，seetune 无法读取。请先转换为 JPEG 或 PNG。
The picture is no longer in memory. Choose it again.: 图片已不在内存中，请重新选择。
The question is no longer in memory. Ask it again.: 问题已不在内存中，请重新提问。
Choose a picture, or write a question.: 请选择图片或输入问题。
The question has `{tag}` where a picture goes. Choose one, or remove that.: 问题中的 `{tag}` 表示图片的位置。请选择图片，或删除它。
Question: 问题
Ask both models: 向两个模型提问
"This run has not finished, so its newest checkpoint answers: `{name}`.": 这次运行尚未完成，因此由最新的检查点 `{name}` 回答。
Asking.: 正在提问。
Loading the models. The first question takes longest.: 正在加载模型，第一次提问耗时最长。
Base model: 基座模型
Its answer comes here.: 回答将显示在这里。
Reading the question.: 正在读取问题。
It answers next.: 接下来由它回答。
The answer is empty.: 回答为空。
The answer as text: 回答的原文
"{n} boxes.": "{n} 个边界框。"
"Malformed: {n}.": 格式有误：{n} 个。
"{run} is at work on the GPU, so the CPU answers, which is slower.": "{run} 正在使用 GPU，因此改用 CPU 回答，速度较慢。"
"{run} stays loaded on the GPU.": "{run} 仍加载在 GPU 上。"
"{run} stays loaded on the CPU.": "{run} 仍加载在 CPU 上。"
Unload: 卸载
Stop and unload: 停止并卸载
The models are unloaded. The next question loads them again.: 模型已卸载，下次提问时会重新加载。
