"""Recordings and pictures: from a user's file to the bytes that shards keep, and on to what a model reads."""
