"""The Hydra commands. They parse arguments and print results, and delegate to `hierloss.training`."""
