"""Small utilities that know nothing of models or builds."""
