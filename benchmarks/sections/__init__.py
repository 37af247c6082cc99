"""What is measured. A job is a function here that takes the plan and yields figures."""
