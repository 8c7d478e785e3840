"""The full-screen view of a run. It works from a run's JSON events alone, and imports no JAX.

`view` turns events into the state of a run, and `app`, `panels` and `chart` show that state with Textual. The events
come from one of two places:

- A program that trains starts a child process (`process`), lends it the terminal (`terminal`), and sends the events
  over a socket. The child runs `attached`.
- `fitkit watch` reads them from the log in a run's directory (`following`), and runs `watching`.
"""
