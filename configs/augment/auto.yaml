# @package _global_
# noise if `consistency` is set, and otherwise none.
augment: auto
