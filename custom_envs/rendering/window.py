"""A window that shows frames at a steady rate."""

import numpy as np
import pygame
from numpy.typing import NDArray


class Window:
    """Closing it hides the frames, and the episode goes on."""

    def __init__(self, frames_per_second: int) -> None:
        self._rate, self._clock, self._dismissed = frames_per_second, pygame.time.Clock(), False

    def show(self, frame: NDArray[np.uint8]) -> None:
        if self._dismissed:
            return
        image = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        if (screen := pygame.display.get_surface()) is None:  # the envs of a process share one
            pygame.display.init()
            pygame.display.set_caption("Ticks to Flows")
            screen = pygame.display.set_mode(image.get_size())
        screen.blit(image, (0, 0))
        self._clock.tick(self._rate)
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            self.close()

    def close(self) -> None:
        self._dismissed = True
        pygame.display.quit()
