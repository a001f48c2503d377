package tallybox

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"reflect"
	"unicode/utf8"
)

// encode stores text and bytes as they are, and everything else as JSON, as every Tallybox client
// does. The type decides, never the value: in an `any`, "1" and 1 stay apart.
func encode[T any](value T) ([]byte, error) {
	reflected := reflect.ValueOf(&value).Elem()
	if text, ok := any(&value).(textual); ok {
		return text.MarshalText()
	}
	switch {
	case reflected.Kind() == reflect.String:
		return []byte(reflected.String()), nil
	case isBytes(reflected.Type()):
		return reflected.Bytes(), nil
	}
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return bytes.TrimSuffix(buffer.Bytes(), []byte("\n")), err
}

func decode[T any](stored []byte) (value T, err error) {
	reflected := reflect.ValueOf(&value).Elem()
	text, isText := any(&value).(textual)
	switch {
	case isText:
		err = text.UnmarshalText(stored)
	case reflected.Kind() == reflect.String && !utf8.Valid(stored):
		err = errors.New("not UTF-8")
	case reflected.Kind() == reflect.String:
		reflected.SetString(string(stored))
	case isBytes(reflected.Type()):
		reflected.SetBytes(stored)
	default:
		err = json.Unmarshal(stored, &value)
	}
	return value, err
}

// textual is a type that stands for text, such as a time or an address.
type textual interface {
	encoding.TextMarshaler
	encoding.TextUnmarshaler
}

func isBytes(t reflect.Type) bool {
	return t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8
}
