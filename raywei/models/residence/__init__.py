"""Taking a model's weights off its device and putting them back: what sleep, wake and offload share."""
