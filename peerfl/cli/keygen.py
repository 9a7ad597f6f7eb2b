from pathlib import Path

import click


@click.command()
@click.option("--name", required=True, metavar="TEXT", help="The site's name.")
@click.option("--to", default="keys", type=Path, metavar="DIR", show_default=True, help="Folder.")
def keygen(name: str, to: Path) -> None:
    """Make a site's private key, and the certificate that the other sites list."""
    from peerfl.network import keys

    key, certificate = keys.generate(name, to.expanduser())
    click.echo(f"{key}  private: it stays on this machine, for --key")
    click.echo(f"{certificate}  public: send it to the other sites, for their members files")
    digest = keys.digest(keys.read_certificate(certificate)).hex(":").upper()
    click.echo(f"Its SHA-256 fingerprint is {digest}")
