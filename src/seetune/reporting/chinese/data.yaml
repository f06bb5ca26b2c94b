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
"{n} pictures": "{n} 张图片"
The folder holds more. Type a name to find it.: 文件夹里还有更多内容，输入名称即可查找。
No name here holds that text.: 这里没有包含该文字的名称。
This folder is empty.: 这个文件夹是空的。
Use this folder: 使用这个文件夹
