# The Answers view: its heading, and its states without a model.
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
Once a run has finished, you can judge its answers here, ask it about your own pictures, and export it.:
  运行完成后，可以在这里评判它的回答、用自己的图片向它提问，并导出模型。
Start with your data: 从数据开始
Open {run}: 打开 {run}
