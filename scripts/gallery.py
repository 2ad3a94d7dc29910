"""Draw the pictures of docs/family.md. Needs the `render` extra."""

import ct_core
from ct_experiments.gallery import Gallery

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        ct_core.parse_flags(Gallery).run()
