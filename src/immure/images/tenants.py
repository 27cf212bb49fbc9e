"""Pull an image that a server's tenant names. It gets nothing of the user's: no login, name or private layer."""

import contextlib
from collections.abc import Callable, Iterator

from immure.images import built, cache, formats, layers, pull
from immure.images.formats import BadImage, Settings
from immure.images.logins import Login
from immure.images.progress import Progress
from immure.images.pull import Image
from immure.images.registry import Repository
from immure.policy.sections.image import UntrustedName


@contextlib.contextmanager
def pulled(name: UntrustedName, login: Login, allowance: pull.Allowance, tick: Callable[[], None]) -> Iterator[Image]:
    """Provide an image from its registry, as a built one that has no name."""
    with contextlib.ExitStack() as held:
        with pull.explaining(f"cannot use the image {name}"), cache.adding() as held_layers:
            if name.startswith(pull.BUILT):
                raise BadImage("no registry has it")
            found = Repository(name.place, tick, is_tenants=True, login=login).find()
            config = formats.read_config(found)
            stack = pull.layers_of(found, config, held_layers, Progress(name, tick), allowance)
            settings = config.config or Settings()
            files = Image(
                name, found.digest, formats.digest_of(found.config), layers.tree_of(stack), settings, 0, stack
            )
            image = held.enter_context(built.with_settings(files, settings))
        yield image
