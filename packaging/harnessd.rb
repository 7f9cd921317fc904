# frozen_string_literal: true

# Builds from the tapped repository. See docs/install.md for the commands.
class Harnessd < Formula
  desc "Serves PrivOS chat rooms with your own coding agent, one sandbox per room"
  head "file://#{File.dirname(File.realpath(__FILE__), 2)}", using: :git, branch: "main"

  depends_on "rust" => :build

  on_linux do
    depends_on "bubblewrap"
  end

  def install
    system "cargo", "install", *std_cargo_args(path: "harnessd")
    system "cargo", "install", *std_cargo_args(path: "harnessctl")
    system bin/"harnessctl", "man-pages", man1
    doc.install "examples"
    pkgshare.install "schemas"
    generate_completions_from_executable(bin/"harnessctl", "completions")
  end

  service do
    # `harnessctl doctor` and `harnessctl service` expect these service names and this log path.
    name macos: "ai.privos.harnessd", linux: "harnessd"
    run opt_bin/"harnessd"
    keep_alive successful_exit: false
    error_log_path "#{Dir.home}/Library/Logs/harnessd/harnessd.log" if OS.mac?
  end

  test do
    assert_match "does not answer", shell_output("#{bin}/harnessctl status 2>&1", 6)
  end
end
