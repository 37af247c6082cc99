"""The user's objects: finding their components, intercepting their calls, and calling them."""
