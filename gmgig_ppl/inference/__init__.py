"""The conditional distributions of a resolved model, and the four engines that use them."""
