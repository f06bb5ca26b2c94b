# Asking the models, and correcting their answers.
Correct: 纠正
The right answer: 正确的回答
Save as a row: 保存为数据行
Use the label: 填入标注
Use the model's answer: 填入模型的回答
