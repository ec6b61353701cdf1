"""The Hydra configs, installed as `hierloss.configs`."""
