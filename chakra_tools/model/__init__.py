"""The job model: what every stage after conversion works on."""
