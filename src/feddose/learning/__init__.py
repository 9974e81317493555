"""How a model is fitted from what the sites answer."""
