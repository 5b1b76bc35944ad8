"""Decides which thread holds each element, and how a tile gets from one layout to another."""
