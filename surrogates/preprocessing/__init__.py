"""From a user's table to the data that a model trains on."""
