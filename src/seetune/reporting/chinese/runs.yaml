# The Runs view, and the report's charts and tables that it shows.

# The list of runs
Run: 运行
State: 状态
Step: 步数
Loss or reward: 损失或奖励
When: 时间
New run: 新建运行
Compare the ticked runs: 比较勾选的运行
Compare {run}: 比较 {run}
Find out: 去评估
No runs yet: 还没有运行
Each run under this folder appears here as it trains, also one from the command line.:
  这个文件夹下的每次运行都会显示在这里，从命令行启动的也不例外。
Starting: 启动中
Running: 运行中
Stopping: 停止中
Finished: 已完成
Stopped: 已停止
Failed: 失败
Killed: 被终止
Refused: 被拒绝
Not finished: 未完成
Unreadable: 无法读取
"{n} warnings": "{n} 条警告"
"{time} left": 还剩 {time}
"{n} s": "{n} 秒"
"{n} min": "{n} 分钟"
"{hours} h {minutes} min": "{hours} 小时 {minutes} 分钟"
now: 现在
just now: 刚刚
"{n} min ago": "{n} 分钟前"
"{n} h ago": "{n} 小时前"
"{n} days ago": "{n} 天前"

# A run's page
Save and stop: 保存并停止
Resume after step {step}: 从第 {step} 步继续
Start again: 重新开始
See the answers: 查看回答
Train again with changes: 修改设置再训练
To resume, seetune must run this code or contact these hosts. I trust them.:
  继续训练会执行这些代码或连接这些主机。我信任它们。
This run names code or hosts. Agree to them, or use Train again with changes.:
  这次运行指定了代码或主机。请先同意，或者选择「修改设置再训练」。
This run cannot be resumed now.: 这次运行现在无法继续。
This run has ended already.: 这次运行已经结束。
"The last start has ended with this message:": 上一次启动以这条消息结束：
The run ends its step and saves it. You can close this page.: 运行会做完当前这一步并保存。你可以关闭此页面。
The run is ending. It has no new step to save.: 运行正在结束，没有新的步需要保存。
The run was stopped. Step {step} is saved, and it can go on from there.:
  运行已停止。第 {step} 步已保存，可以从那里继续。
The run was stopped before its first step.: 运行在第一步之前被停止。
The run on {host} has stopped giving signs of life.: "{host} 上的运行已经没有动静。"
The run's process was killed before it could say why.: 运行的进程被强行终止，没来得及说明原因。
"It was last seen at this: {phase}.": 它最后的状态是：{phase}。
It was last seen in step {step}.: 它最后停在第 {step} 步。
The usual causes are a lack of host memory, a job's time limit, the command kill, and a restart of the machine.:
  常见原因有主机内存不足、作业超时、kill 命令，以及机器重启。
This run was started in {folder}, which is outside the page's folders. If it needs files from there, restart `seetune ui` with --allow and that folder.:
  这次运行是在 {folder} 中启动的，该文件夹不在本页面的文件夹之内。如果它需要那里的文件，请加上 --allow 和该文件夹重新启动 `seetune ui`。
This run has not finished, and has recorded no reason. An earlier release of seetune may have started it.:
  这次运行没有完成，也没有记录原因。它可能是由旧版 seetune 启动的。
A file of this run is not as seetune writes it ({error}).:
  这次运行的某个文件与 seetune 写入的格式不符（{error}）。
"{file} is damaged, or is not seetune's.": "{file} 已损坏，或者不是 seetune 的文件。"
"{file} is not a plain file.": "{file} 不是普通文件。"
Getting ready: 准备中
"Getting ready: {phase}": 准备中：{phase}
Time left: 剩余时间
Time in training: 训练用时
The command's own output has the others.: 其余警告见命令自身的输出。
The curves appear with the first logged step.: 记录下第一步之后，这里会出现曲线。
Commands: 命令
Exit code {code}: 退出码 {code}
It has printed nothing yet.: 它还没有任何输出。

# What a run is doing
starting: 正在启动
checking the checkpoint: 正在检查检查点
checking the model's weights: 正在核对模型权重
reading the model's config and tokenizer: 正在读取模型配置和分词器
reading the data: 正在读取数据
looking for duplicates: 正在查找重复的行
planning the memory: 正在规划内存
loading the model: 正在加载模型
loading the checkpoint: 正在加载检查点
trying the rewards: 正在试算奖励
starting to train: 即将开始训练
evaluating: 正在评估
answering: 正在回答
scoring the answers: 正在为回答评分
saving: 正在保存
writing the results: 正在写入结果

# The charts
By step: 逐步曲线
"{title} by step": "{title}随步数的变化"
Gradient norm: 梯度范数
Tokens a second: 每秒 token 数
training: 训练
evaluation: 评估
vision: 视觉编码器
projector: 投影层
language: 语言模型
reward: 奖励
rewards: 奖励
sampling: 采样
The {measure} in training: 训练中的{measure}
The mean {measure} was {start} in the first {n} steps, and {end} in the last {n} steps.:
  最初 {n} 步的平均{measure}为 {start}，最后 {n} 步为 {end}。
"The steps' time:": 各步的耗时：
Spread of the rewards: 奖励的离散程度
total: 总计
Tokens in a completion: 采样回答的 token 数
mean: 平均
most: 最多
largest: 最大
Share of completions cut off: 被截断的采样回答占比
Entropy: 熵
Sampler's gap to the trainer: 采样与训练的偏差
Seconds in a step: 每步的秒数
Share without signal: 无信号的占比
of all groups: 占所有组
all lowest: 全部最低
all highest: 全部最高
Share of tokens clipped: 被裁剪的 token 占比
Reward of the chosen answer: 优选回答的奖励
Reward of the rejected answer: 落选回答的奖励
Baseline (KL estimate): 基线（KL 估计）

# What trains, the data and the settings
What trained: 训练了什么
What trains: 正在训练什么
Part: 部分
Trains: 训练方式
Parameters: 参数量
Trainable: 可训练
Rate: 学习率
frozen: 冻结
full: 全参数
Starts from: 起点
the adapters {names}: 适配器 {names}
Task: 任务
Runs on: 运行设备
Engine: 引擎
Completions: 采样回答
Rewards: 奖励
Augment: 数据增强
Packs: 打包
Data set: 数据集
Read: 已读取
Remarks: 备注
"{n} dropped: {reason}": 丢弃 {n} 行：{reason}
"{n} repeats": 重复 {n} 行
The first problems; data_accounts.json has them all:
  最先出现的问题；全部问题见 data_accounts.json
Settings: 设置
Every key, as resolved: 所有键的最终取值

# Groups of completions
Completions of step {step}: 第 {step} 步的采样回答
Training makes the completions with a positive advantage likelier. Groups with a signal are shown before others.:
  训练会提高优势为正的回答的概率。有信号的组排在前面。
Completions, best first: 采样回答（最好的在前）
Best completion: 最佳采样回答
Solution: 参考答案
advantage: 优势
"{n} times": "{n} 次"
empty: 空
none: 无
no signal: 无信号
completions.jsonl has {n} more.: completions.jsonl 中还有 {n} 个。

# The comparison
Comparison: 比较
Comparing the runs: 正在比较这些运行
Choose 2 to {most} runs to compare.: 请选择 2 至 {most} 次运行来比较。
The others are compared with this run.: 其他运行都与它比较。
Compare the others with this run: 改为与它比较
"{run} has not finished. Its scores and settings are those of the result that it holds.":
  "{run} 尚未完成。这里的得分和设置来自它现有的结果。"
"These commands give the runs more rows in common:": 这些命令可以让各次运行有更多共同的行：
On {n} common rows: 基于 {n} 个共同的行
better: 更好
worse: 更差
not told apart: 分不出高下
In brackets are the 95% intervals. A difference is to the first run, on the same rows.:
  括号内为 95% 置信区间。差值是在相同的行上与第一次运行相比得出的。
Settings that differ: 不同的设置
Setting: 设置项
unset: 未设置
No stored setting differs.: 已保存的设置完全相同。
