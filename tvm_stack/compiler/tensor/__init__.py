"""Compiling tensor models: any graph of Relax ops, with any number of dynamic dimensions."""
