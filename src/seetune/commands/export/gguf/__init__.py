"""An export as GGUF files, for llama.cpp and Ollama."""
