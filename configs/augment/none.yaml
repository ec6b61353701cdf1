# @package _global_
augment: null
