# The frame of the local page, and the pieces that all its views use.
Data: 数据
Train: 训练
Runs: 运行
Answers: 回答
Views: 视图
Skip to the content: 跳到正文
Light or dark: 切换浅色或深色
The page's server does not answer. Your runs go on without it. Start seetune ui again to go on here.:
  页面的服务没有响应。正在进行的运行不受影响。请重新启动 seetune ui 以继续。
The server was started again, and has a new token. Paste its address to go on where you were.:
  服务已重新启动，令牌已更换。粘贴新的地址即可从这里继续。
Go on: 继续
Copy: 复制
Copied: 已复制
Pages: 分页
Previous: 上一页
Next: 下一页
Page {page} of {pages}: 第 {page} 页，共 {pages} 页
This cannot be shown: 无法显示
Go to the first page: 回到首页
There is no such page.: 没有这个页面。
This is above the limit of {n} MB.: 超过了 {n} MB 的上限。
This failed with {error}. The terminal of seetune ui says where.: 发生了 {error}。详情见运行 seetune ui 的终端。
"{n} characters": "{n} 个字符"
The command has gone without a word, as when its machine is switched off.: 命令没有留下任何记录就消失了，例如机器被关闭。
The command was ended by {signal}.: 命令被信号终止：{signal}。
The system does that when memory runs out.: 内存耗尽时，系统会这样做。
seetune {command} is at work in this run. Wait for its end.: seetune {command} 正在处理这次运行，请等它结束。
