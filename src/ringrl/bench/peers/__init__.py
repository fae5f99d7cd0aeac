"""The peers: other libraries that ringrl is compared with, each in its fastest set-up."""
