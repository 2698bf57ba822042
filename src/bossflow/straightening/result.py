MANIFEST="straightened.json"
