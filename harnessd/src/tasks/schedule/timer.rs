//! Generates and installs the systemd or launchd units that run `harnessctl` on a copy of a task.

use std::path::PathBuf;

use harness_proto::{
    Result,
    app_paths::AppPaths,
    service_manager::{self, USES_LAUNCHD, escape_plist_text, run_systemctl},
};

use super::recurrence::TaskRecurrence;
use crate::{domain::ids::TaskName, util::files};

/// The unit files of one task's timer.
pub struct ScheduledTaskTimerUnits {
    name: String,
    directory: PathBuf,
}

impl ScheduledTaskTimerUnits {
    pub fn new(task: &TaskName, app_paths: &AppPaths) -> Self {
        let name = if USES_LAUNCHD {
            format!("{}.task.{task}", service_manager::LAUNCHD_LABEL)
        } else {
            format!("harnessd-task-{task}")
        };
        Self {
            name,
            directory: service_manager::get_service_unit_directory(app_paths),
        }
    }

    /// Returns the extension and contents of each unit file.
    pub fn render_timer_unit_files(
        &self,
        recurrence: TaskRecurrence,
        command: &[&str],
        path: &str,
        umask: u16,
    ) -> Vec<(&'static str, String)> {
        if USES_LAUNCHD {
            return vec![(
                "plist",
                render_launchd_plist(&self.name, recurrence, command, path, umask),
            )];
        }
        let trigger = match recurrence {
            TaskRecurrence::Interval(seconds) => {
                format!(
                    "OnActiveSec={0}\nOnUnitActiveSec={0}",
                    TaskRecurrence::compute_timer_period(seconds)
                )
            }
            TaskRecurrence::Daily(time) => format!(
                "OnCalendar=*-*-* {}\nPersistent=true",
                time.strftime("%H:%M")
            ),
        };
        let command = service_manager::format_systemd_exec_start(command);
        let path = service_manager::quote_systemd_argument(&format!("PATH={path}"));
        let service = format!(
            "[Unit]\nDescription=Agent Task of harnessd\nAfter={}\nStartLimitIntervalSec=0\n\n\
            [Service]\nType=oneshot\nEnvironment={path}\nUMask={umask:04o}\n\
            ExecStart={command}\nSuccessExitStatus=3\n",
            service_manager::SYSTEMD_UNIT_NAME
        );
        vec![
            ("service", service),
            (
                "timer",
                format!(
                    "[Timer]\n{trigger}\nAccuracySec=1s\n\n[Install]\nWantedBy=timers.target\n"
                ),
            ),
        ]
    }

    fn build_unit_file_path(&self, extension: &str) -> PathBuf {
        self.directory.join(format!("{}.{extension}", self.name))
    }

    pub fn install_and_start_timer(&self, units: &[(&str, String)]) -> Result<()> {
        self.disable_service_manager_timer();
        units.iter().try_for_each(|(extension, text)| {
            files::write_file_durably(&self.build_unit_file_path(extension), text)
        })?;
        if USES_LAUNCHD {
            return service_manager::load_launch_agent(
                &self.name,
                &self.build_unit_file_path("plist"),
            );
        }
        run_systemctl(&["daemon-reload"])
            .and_then(|_| run_systemctl(&["enable", "--now", &format!("{}.timer", self.name)]))
            .map(drop)
    }

    pub fn uninstall_timer_units(&self) -> Result<()> {
        self.disable_service_manager_timer();
        ["plist", "service", "timer"]
            .iter()
            .try_for_each(|extension| {
                files::remove_path_recursively(&self.build_unit_file_path(extension))
            })
    }

    /// Ignores errors, because the timer may not exist.
    fn disable_service_manager_timer(&self) {
        if USES_LAUNCHD {
            service_manager::unload_launch_agent(&self.name);
        } else {
            run_systemctl(&["disable", "--now", &format!("{}.timer", self.name)]).ok();
        }
    }
}

fn render_launchd_plist(
    label: &str,
    recurrence: TaskRecurrence,
    command: &[&str],
    path: &str,
    umask: u16,
) -> String {
    let trigger = match recurrence {
        TaskRecurrence::Interval(seconds) => {
            format!(
                "<key>StartInterval</key><integer>{}</integer>",
                TaskRecurrence::compute_timer_period(seconds)
            )
        }
        TaskRecurrence::Daily(time) => format!(
            "<key>StartCalendarInterval</key><dict>\
            <key>Hour</key><integer>{}</integer><key>Minute</key><integer>{}</integer></dict>",
            time.hour(),
            time.minute()
        ),
    };
    let arguments: String = command
        .iter()
        .map(|argument| format!("<string>{}</string>", escape_plist_text(argument)))
        .collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<plist version=\"1.0\"><dict>\n\
        <key>Label</key><string>{label}</string>\n\
        <key>ProgramArguments</key><array>{arguments}</array>\n\
        <key>EnvironmentVariables</key><dict><key>PATH</key><string>{}</string></dict>\n\
        <key>Umask</key><integer>{umask}</integer>\n{trigger}\n</dict></plist>\n",
        escape_plist_text(path)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launchd_plist_preserves_arguments_and_time() {
        let text = render_launchd_plist(
            "a.b",
            TaskRecurrence::new(0, "03:05").unwrap(),
            &["/a & <b>/ctl", "run"],
            "/bin",
            0o22,
        );
        let agent = plist::Value::from_reader_xml(text.as_bytes())
            .unwrap()
            .into_dictionary()
            .unwrap();
        assert_eq!(
            agent["ProgramArguments"],
            plist::Value::Array(vec!["/a & <b>/ctl".into(), "run".into()])
        );
        assert_eq!(
            agent["StartCalendarInterval"].as_dictionary().unwrap()["Minute"],
            5.into()
        );
    }
}
