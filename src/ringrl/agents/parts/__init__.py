"""The layers and encoders that the agents share."""
