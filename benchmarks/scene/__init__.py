"""Speed and accuracy of the scene pipeline."""
