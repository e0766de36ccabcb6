//! Reads the logging settings.

use jiff::Timestamp;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;

use crate::config::options::{Role, logging as opt};
use crate::config::reader::Reader;
use crate::config::{Located, Logging};

pub fn logging(reader: &mut Reader, role: Role) -> Logging {
    let debug = reader.switch(opt::DEBUG);
    let file = reader.path(opt::LOG_FILE);
    let file = match (reader.path(opt::LOG_DIR).transpose(), &file.value) {
        (None, _) => file,
        (Some(directory), Some(name)) => Located { value: Some(directory.value.join(name)), place: file.place },
        (Some(directory), None) => {
            let program = reader.inputs().program.as_deref().unwrap_or(role.program());
            directory.map(|directory| Some(directory.join(format!("{program}.log"))))
        }
    };
    Logging {
        debug,
        file,
        stderr: reader.switch(opt::USE_STDERR),
        journal: reader.switch(opt::USE_JOURNAL) | reader.switch(opt::USE_SYSLOG),
        json: reader.switch(opt::USE_JSON),
        date_format: date_format(reader),
    }
}

/// The Python Kuryr accepts any pattern, so an invalid one must not keep the service from starting.
fn date_format(reader: &mut Reader) -> String {
    let pattern = reader.or_default(opt::DATE_FORMAT, |text| Ok(text.to_owned()));
    if strtime::format(&pattern.value, &Timestamp::UNIX_EPOCH.to_zoned(TimeZone::UTC)).is_ok() {
        return pattern.value;
    }
    reader.warn(&pattern.place, "is not a strftime pattern, so the default is used", "Correct or remove it");
    reader.remove_effective(&pattern.place);
    opt::DATE_FORMAT.default.unwrap_or_default().to_owned()
}
