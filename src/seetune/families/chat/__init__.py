"""From a conversation to tokens, by the checkpoint's chat template."""
