"""What `import tosac` offers: compiling, and the compiled model."""
