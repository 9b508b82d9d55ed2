"""The PyTorch front end."""

from tilecast.frontends.torch.archive import import_archive
from tilecast.frontends.torch.exporting import export_module
from tilecast.frontends.torch.importer import import_programs

__all__ = ["export_module", "import_archive", "import_programs"]
