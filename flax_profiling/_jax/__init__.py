"""Every private or unstable use of JAX and Orbax."""
