"""`seetune serve`: OpenAI's chat API in front of the generation engine."""
