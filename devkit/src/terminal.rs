//! Runs a program on a pseudo-terminal, sends keystrokes, and reads the output.

use std::{
    fs::File,
    io::{Read, Write},
    process::Child,
    sync::Arc,
    thread,
};

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::{environment::TestEnvironment, wait::WaitableMutex};

pub struct TestTerminal {
    child: Child,
    pty_master: File,
    /// The raw output so far, and whether end-of-file was reached.
    transcript: Arc<WaitableMutex<(String, bool)>>,
    emulator: Arc<WaitableMutex<vt100::Parser>>,
    search_offset: usize,
}

impl TestTerminal {
    pub fn spawn(env: &TestEnvironment, argv: &[&str]) -> Self {
        let master =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and(unlockpt(&master)).unwrap();
        let flags =
            rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NOCTTY | rustix::fs::OFlags::CLOEXEC;
        let pty_slave = rustix::fs::open(
            ptsname(&master, Vec::new()).unwrap(),
            flags,
            rustix::fs::Mode::empty(),
        )
        .unwrap();
        let size = rustix::termios::Winsize {
            ws_row: 24,
            ws_col: 80,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        rustix::termios::tcsetwinsize(&pty_slave, size).unwrap();
        let clone_slave = || pty_slave.try_clone().unwrap();
        let child = env
            .build_command("setsid")
            .args(["--ctty", "--wait"])
            .args(argv)
            .env("NO_COLOR", "1")
            // Disables line wrapping, so that tests do not depend on the positions of line breaks.
            .env("COLUMNS", "0")
            .stdin(clone_slave())
            .stdout(clone_slave())
            .stderr(clone_slave())
            .spawn()
            .unwrap();
        let pty_master = File::from(master);
        let transcript = Arc::<WaitableMutex<(String, bool)>>::default();
        let mut output = pty_master.try_clone().unwrap();
        let shared_transcript = transcript.clone();
        // The emulator's default size is also 80 by 24.
        let emulator = Arc::<WaitableMutex<vt100::Parser>>::default();
        let shared_emulator = emulator.clone();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(byte_count @ 1..) = output.read(&mut buffer) {
                shared_emulator.with_lock(|emulator| emulator.process(&buffer[..byte_count]));
                shared_transcript.with_lock(|transcript| {
                    transcript.0 += &String::from_utf8_lossy(&buffer[..byte_count])
                });
            }
            shared_transcript.with_lock(|transcript| transcript.1 = true);
        });
        Self {
            child,
            pty_master,
            transcript,
            emulator,
            search_offset: 0,
        }
    }

    /// Waits for `text` in the output that follows the previous match.
    #[track_caller]
    pub fn wait_for_terminal_output(&mut self, text: &str) -> &mut Self {
        self.search_offset += self.transcript.wait_for(text, |(transcript, is_closed)| {
            let match_offset = transcript[self.search_offset..].find(text);
            assert!(
                match_offset.is_some() || !is_closed,
                "the program exited without printing {text:?}:\n{transcript}"
            );
            match_offset.map(|offset| offset + text.len())
        });
        self
    }

    /// Waits until the emulated screen contains `text`. For full-screen programs.
    #[track_caller]
    pub fn wait_for_screen_text(&mut self, text: &str) -> &mut Self {
        self.emulator.wait_for(text, |emulator| {
            emulator.screen().contents().contains(text).then_some(())
        });
        self
    }

    pub fn get_screen(&self) -> vt100::Screen {
        self.emulator
            .with_lock(|emulator| emulator.screen().clone())
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    /// Whether echo is on, the primary screen is active and the cursor is visible.
    pub fn is_terminal_mode_restored(&self) -> bool {
        self.is_echo_enabled()
            && !self.get_screen().alternate_screen()
            && !self.get_screen().hide_cursor()
    }

    fn is_echo_enabled(&self) -> bool {
        let modes = rustix::termios::tcgetattr(&self.pty_master)
            .unwrap()
            .local_modes;
        modes.contains(rustix::termios::LocalModes::ECHO)
    }

    pub fn send_keys(&mut self, keys: &str) -> &mut Self {
        self.pty_master.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits until the program disables echo, as for a password prompt.
    pub fn wait_for_echo_off(&mut self) -> &mut Self {
        crate::wait::wait_until("echo to be disabled", || !self.is_echo_enabled());
        self
    }

    /// Waits for the program to exit, asserts `expected_code`, and returns the whole output.
    #[track_caller]
    pub fn assert_exit_code(&mut self, expected_code: i32) -> String {
        let transcript = self
            .transcript
            .wait_for("the program to exit", |(transcript, is_closed)| {
                is_closed.then(|| transcript.clone())
            });
        assert_eq!(
            self.child.wait().unwrap().code(),
            Some(expected_code),
            "{transcript}"
        );
        transcript
    }
}
