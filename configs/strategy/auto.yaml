# @package _global_
# In this process on one device, and as ddp on several.
strategy: auto
