"""`raywei.sleep`, `raywei.wake` and `raywei.offload`: taking weights off a device and putting them back."""
