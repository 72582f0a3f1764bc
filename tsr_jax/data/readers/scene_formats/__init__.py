"""One reader for each format of scenes with boxes. Each returns a SceneManifest."""
