"""An import-linter contract: a private module is imported only from inside its own package."""

from importlinter import Contract, ContractCheck, output

# These private packages serve every layer.
SHARED_PACKAGES = ("mlprune._kernels", "mlprune._utils")


def is_private_import(importer, imported):
    """Return whether `imported` is private to a package that does not directly hold `importer`."""
    package, _, name = imported.rpartition(".")
    if not name.startswith("_") or imported in SHARED_PACKAGES:
        return False
    return package not in (importer, importer.rpartition(".")[0])


class PrivateModulesContract(Contract):
    def check(self, graph, verbose):
        violations = [
            (importer, imported)
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if is_private_import(importer, imported)
        ]
        return ContractCheck(kept=not violations, metadata={"violations": violations})

    def render_broken_contract(self, check):
        for importer, imported in check.metadata["violations"]:
            output.print_error(f"{importer} imports the private module {imported}", bold=False)
