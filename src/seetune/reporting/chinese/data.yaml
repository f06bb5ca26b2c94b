# The Data view of the local page.
Data file or folder: 数据文件或文件夹
A path, a registered name, or hf::owner/name: 路径、已注册的名称，或 hf::owner/name
Browse…: 浏览…
Choose a data file or folder: 选择数据文件或文件夹
Close: 关闭
Filter by name: 按名称筛选
Model: 模型
A folder, or a name on the hub: 文件夹，或模型库中的名称
Folder: 文件夹
File: 文件
The folder holds more. Type a name to find it.: 文件夹里还有更多内容，输入名称即可查找。
No name here holds that text.: 这里没有包含该文字的名称。
This folder is empty.: 这个文件夹是空的。
Use this folder: 使用这个文件夹
"Next: train": 下一步：训练
Check: 检查
The rows: 数据行
Choose a model: 请选择模型
Each model cuts text and sizes pictures in its own way. Name one above to see the rows.:
  每个模型切分文本、缩放图片的方式都不同。在上方填写模型后即可查看数据行。
What should the model learn from?: 想让模型从哪些数据学习？
Choose a folder of labelled pictures, or a file of rows. You will see each row as the model does.:
  选择一个带标注的图片文件夹，或一个数据文件。你会看到每一行在模型眼中的样子。
This folder: 当前文件夹
No data was found near the top of {folder}. Copy some there, and load this page again.:
  在 {folder} 的前几层中没有找到数据。请把数据复制到那里，再刷新本页。
? Pictures may lie in a folder for each class, or have COCO, YOLO, VOC, LabelMe or Label Studio labels. Rows may be
  JSON, JSONL, CSV, Excel or Parquet.
: 图片可以按类别分文件夹存放，也可以带 COCO、YOLO、VOC、LabelMe 或 Label Studio 标注。数据行可以是 JSON、JSONL、CSV、Excel 或 Parquet。
A comma separates data sets. To use {name}, choose it with Browse.: 逗号用于分隔多个数据集。要使用 {name}，请通过“浏览”选择它。
Question for every picture: 对每张图片提出的问题
Leave it empty for the question in the rows below: 留空则使用下方数据行中的问题
Fields: 字段
Example: 示例
Read as: 读作
Read {field} as: 将 {field} 读作
"Not read: {names}": 未读取：{names}
Each one has its use.: 每个字段都已指定用途。
None of the first rows can be read. Say what each field holds.: 开头的数据行都无法读取。请说明每个字段的内容。
Not in the first rows: 开头的数据行中没有
"Automatic: {use}": 自动：{use}
Not read: 未读取
Leave it out: 忽略
Other columns: 其他列
Undo all choices: 撤销全部选择
The picture: 图片
The question: 问题
The answer: 回答
The conversation: 对话
The system prompt: 系统提示词
The video: 视频
The boxes: 边界框
The options: 选项
Check again: 重新检查
Waiting for another check…: 正在等待另一项检查…
Reading the model's tokenizer…: 正在读取模型的分词器…
Reading the rows…: 正在读取数据行…
Opening every picture…: 正在逐一打开图片…
Looking for duplicates…: 正在查找重复的行…
The data could not be checked.: 无法检查这些数据。
Training would fail on this data.: 用这些数据训练会失败。
The data is ready to train on.: 数据可以用于训练。
Rows read: 已读取的行
For training: 用于训练
Held out: 留出
Dropped: 已丢弃
Problems: 问题
Error: 错误
Warning: 警告
None was found in any row.: 所有数据行都没有发现问题。
Tokens per row: 每行的 token 数
The longest row needs {n} tokens.: 最长的一行需要 {n} 个 token。
Notes and the command: 说明与命令
These rows come as soon as the whole set is read.: 读完整个数据集后，就会显示这些行。
Show the first rows: 显示开头的数据行
The first rows: 开头的数据行
All rows: 全部数据行
Show all rows: 显示全部数据行
Learned text: 模型要学习的文本
Go to row: 跳到行
Row {n} is not among the rows in use. These are the nearest.: 第 {n} 行不在使用的数据行中。以下是最接近的行。
There are no such rows.: 没有这样的数据行。
Cannot be used: 无法使用
piece {n}: 第 {n} 段
It cannot be opened.: 无法打开。
"{n} frames": "{n} 帧"
from {size}: 原图 {size}
"{n} media tokens": "{n} 个媒体 token"
"{n} more are not shown.": 另有 {n} 个未显示。
"In the first epoch: {change}": 第一轮的增强：{change}
Chosen: 优选回答
Rejected: 落选回答
Good answer: 好的回答
Bad answer: 差的回答
"{n} learned": 学习 {n} 个
"{n} of media": 媒体 {n} 个
Only the model's completions are learned: 只学习模型自己生成的回答
Solution, for the rewards: 参考答案，供奖励函数使用
The row has no solution.: 这一行没有参考答案。
Rows with an error: 有错误的行
Stop the run: 停止运行
Skip them: 跳过
"{name} (a link that leads outside)": "{name}（指向外部的链接）"
This view does not run your reward code. `seetune check` tries it, and so does the start of a run.: 此页面不会运行你的奖励代码。`seetune check` 和开始训练时会试运行它。
These choices seem to be for other data.: 这些选择似乎是为别的数据做的。
So few held-out rows can hardly prove that the model has learned. You can hold out more under Train.:
  留出的行太少，很难证明模型学会了。可以在“训练”中多留出一些。

# The usual kinds of problems.
missing_media: 找不到媒体文件
damaged_media: 媒体文件已损坏
invalid_media: 媒体无效
unsupported_media: 不支持的媒体格式
outside_media: 媒体在文件夹之外
download_failed: 下载失败
flat_picture: 图片几乎是纯色
unreadable_file: 文件无法读取
invalid_json: JSON 无效
invalid_csv: CSV 无效
invalid_row: 数据行无效
invalid_label: 标注无效
invalid_box: 边界框无效
empty_box: 边界框没有面积
clipped_box: 边界框被裁剪
empty_answer: 回答为空
empty_question: 问题为空
unlabelled: 没有标注
overlong: 过长
placeholder_added: 已补上图片占位符
placeholder_count: 占位符数量不符
unread_field: 有字段未读取
duplicate: 重复
conflicting_answers: 回答互相矛盾
shared_with_training: 与训练数据重合
