"""Vulkan, which runs on the GPUs of Android phones."""
