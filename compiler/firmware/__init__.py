"""firmware.zip: what a board needs to run a compiled model on TFLite Micro, and to prove that it does."""
