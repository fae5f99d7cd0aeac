"""Shows an environment in a window, at the environment's own frame rate."""

import os

from ringrl.core.errors import RefusedError, needing_extra
from ringrl.envs.batched import Environments
from ringrl.reporting.pictures import picture_of

_INVISIBLE_DRIVERS = ("offscreen", "dummy")


class Window:
    """It draws the pictures that a video would hold, so it needs no "human" render mode."""

    def __init__(self, title: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # Ctrl-C must still end the command.
        with needing_extra("video", "--render"):
            import pygame

        try:
            pygame.display.init()
            # With no screen, SDL silently falls back to a driver that shows nothing.
            is_chosen = "SDL_VIDEODRIVER" in os.environ
            has_screen = is_chosen or pygame.display.get_driver() not in _INVISIBLE_DRIVERS
        except pygame.error:
            has_screen = False
        if not has_screen:
            raise RefusedError(
                "--render found no screen. Set DISPLAY, as `ssh -X` does, or pass --video FILE.mp4."
            )
        self._pygame, self._title, self._clock = pygame, title, pygame.time.Clock()
        self._is_open = False
        self.is_dismissed = False
        """Whether the user has closed the window or pressed Escape."""

    def show(self, environments: Environments, is_paced: bool) -> None:
        """Draws the first environment. If `is_paced`, it then waits until the next frame is due."""
        pygame = self._pygame
        picture = pygame.surfarray.make_surface(picture_of(environments).swapaxes(0, 1))
        if not self._is_open or pygame.display.get_surface() is None:
            self._is_open = True
            pygame.display.set_mode(picture.get_size(), pygame.RESIZABLE)
            pygame.display.set_caption(self._title)
        for event in pygame.event.get():
            is_escape = event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE
            self.is_dismissed |= is_escape or event.type == pygame.QUIT
        screen = pygame.display.get_surface()
        assert screen is not None
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        pygame.display.flip()
        self._clock.tick(environments.frames_per_s if is_paced else 0)

    def close(self) -> None:
        self._pygame.display.quit()
