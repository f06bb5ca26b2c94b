# The Train view.
A new run: 新的运行
Run folder: 运行文件夹
Held-out share: 留出比例
0.1 keeps a tenth for scoring.: 0.1 即留出十分之一用于评分。
the evaluation data: 使用评估数据
Frozen: 冻结
Full: 全参数
Vision encoder: 视觉编码器
Train it for unusual pictures.: 图片较特殊时可以训练它。
Projector: 投影层
Joins pictures to words.: 把图片接入语言模型。
Language model: 语言模型
LoRA needs little memory.: LoRA 占用的内存很少。
Epochs: 轮数
Passes over the data.: 把数据训练几遍。
Or steps: 或步数
Wins over the epochs.: 填写后优先于轮数。
as the epochs give: 由轮数决定
Learning rate: 学习率
1e-4 suits large models.: 大模型适合用 1e-4。
Rows per step: 每步行数
On each device.: 按每个设备计。
Largest picture: 图片上限
Small print needs more.: 小字需要更大的图片。
Automatic: 自动
Quantization: 量化
Shrinks the frozen weights.: 压缩冻结的权重。
"Off": 关闭
4 bits: 4 位
8 bits: 8 位
Default: 默认
"{value} (default)": "{value}（默认）"
Any other setting goes here.: 其他设置都可以写在这里。
Line {n}: 第 {n} 行
Open…: 打开…
Open: 打开
A YAML file or a run's folder: YAML 文件或运行文件夹
It replaces the YAML here. The file is never changed.: 它会替换这里的 YAML，原文件不会被修改。
"{name} is neither a YAML file nor the folder of a run.": "{name} 既不是 YAML 文件，也不是运行文件夹。"
Checking the settings…: 正在检查设置…
Start training: 开始训练
"{n} settings need a change.": 有 {n} 项设置需要修改。
"`seetune train` saves to {run}, and goes on without this page.": "`seetune train` 会保存到 {run}，关闭页面后仍会继续。"
Choose the data to train on.: 请选择训练数据。
The data has its own validation split, which a held-out share leaves unused.: 数据自带验证集，设置了留出比例就不会用到它。
Use that split: 使用自带的验证集
"`{key}` was chosen for a quick start with LoRA on SmolVLM-256M.": "`{key}` 的值是为用 LoRA 快速微调 SmolVLM-256M 而选的。"
"`image_size` in the YAML limits the pictures too.": YAML 中的 `image_size` 也会限制图片大小。
Remove it: 删除它
With `gradient_accumulation_steps`, a step has {n} rows on each device.: 算上 `gradient_accumulation_steps`，每个设备每步 {n} 行。
Use the default: 使用默认值
"{run} holds a run, which a start would replace.": "{run} 中已有一次运行，在这里开始会覆盖它。"
"{run} holds a run, which a start would resume or replace.": "{run} 中已有一次运行，在这里开始会接着它训练或覆盖它。"
Use {name}: 改用 {name}
See that run: 查看那次运行
See the rows: 查看数据行
"{run} is training. A second run would share the machine with it.": "{run} 正在训练。再开始一次运行会与它争用这台机器。"
"The last start failed: {reason}": 上次启动失败：{reason}
"{key} would be stored with the run. Write `{form}` as its value, and set {variable} before you start seetune ui.":
  "{key} 会随运行一起保存。请把它的值写成 `{form}`，并在启动 seetune ui 之前设置 {variable}。"
This line holds a hub token, which would be stored with the run. Put it into HF_TOKEN instead.:
  这一行含有 Hub 令牌，它会随运行一起保存。请改为放在 HF_TOKEN 中。
Memory: 内存
Weights: 权重
Gradients: 梯度
Optimizer: 优化器
Activations: 激活值
Other models: 其他模型
Sampling: 采样
Parameters that train: 可训练参数
Steps: 步数
Disk: 磁盘
It would run, more slowly, in {least}.: 最少 {least} 也能运行，只是更慢。
The estimate has made way for a run.: 估算已中止，把资源让给了训练。
It fits: 放得下
It does not fit: 放不下
"It takes {total} of the {budget} that the CPU has for it.": 在 CPU 上需要 {total} 内存，可用 {budget}。
"It takes {total} of the {budget} that each GPU has for it.": 每块 GPU 需要 {total} 显存，可用 {budget}。
"These changes would fit, the fastest first:": 这样修改就放得下，越靠前越快：
Choose smaller pictures or a smaller model.: 请选择更小的图片或更小的模型。
It would fit on {n} such GPUs.: 用 {n} 块这样的 GPU 就放得下。
This is for the first {n} rows. You can start without waiting for the rest.: 这是按前 {n} 行估算的。不必等其余的行，现在就可以开始训练。
Estimating. You can start without waiting.: 正在估算。不必等待，现在就可以开始训练。
There is no estimate, for the reason that is marked in red.: 无法估算，原因已用红色标出。
Try again: 重试
The estimate appears once there is data and the settings are accepted.: 选好数据且设置通过检查后，这里会显示估算结果。
More about this estimate: 估算的详情
loading the libraries: 正在加载程序库
tracing the model: 正在分析模型
"{name} has replaced your YAML.": "{name} 已替换你的 YAML。"
Undo: 撤销
Some pictures or videos cannot be opened, so the run would fail. Mend them, or skip their rows.:
  有些图片或视频无法打开，训练会因此失败。请修复它们，或跳过这些行。
These epochs give only {steps} steps. A new task often needs {n} or more.: 这些轮数只有 {steps} 步。学一个新任务通常需要 {n} 步以上。
Train for {n} steps: 训练 {n} 步
