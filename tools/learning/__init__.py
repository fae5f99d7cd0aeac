"""The scores that the default agents must reach. `make marks` trains and checks them."""
