"""What makes an update fast without changing what it computes. It is applied from outside."""
