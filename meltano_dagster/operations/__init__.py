"""What a user asks for, without any printing."""
