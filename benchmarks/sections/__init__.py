"""What is measured. A section is a function that takes the plan and yields figures."""
