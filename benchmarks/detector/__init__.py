"""Speed, accuracy and training data of oeyolo."""
