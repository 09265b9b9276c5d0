// Package stepjson encodes the results of steps as JSON, and refuses a value that would come back changed.
package stepjson

import (
	"encoding"
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"slices"
)

// options keep the representation of format 1, so that stored results decode as they were written.
var options = json.JoinOptions(jsonv1.DefaultOptionsV1(), jsontext.AllowInvalidUTF8(false),
	jsontext.EscapeForHTML(false), jsontext.EscapeForJS(false))

// A Result is an encoded value.
type Result struct {
	JSON []byte
	// Types is a JSON object that maps JSON pointers to keys of exactTypes, or nil.
	Types []byte
}

// exactTypes are restored in an interface, where JSON would make a string of bytes and round a large integer.
var exactTypes = map[string]reflect.Type{
	"bytes": reflect.TypeFor[[]byte](),
	"int":   reflect.TypeFor[int](), "int64": reflect.TypeFor[int64](),
	"uint": reflect.TypeFor[uint](), "uint64": reflect.TypeFor[uint64](),
}

const maxExactFloat = 1 << 53

// getExactType returns the key in exactTypes for a value that generic JSON would change, or "".
func getExactType(v reflect.Value) string {
	switch {
	case v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8 && !v.IsNil():
		return "bytes"
	case v.CanInt() && (v.Int() > maxExactFloat || v.Int() < -maxExactFloat):
		return v.Kind().String()
	case v.CanUint() && v.Uint() > maxExactFloat:
		return v.Kind().String()
	}
	return ""
}

// Encode returns the stored form of *pointer.
func Encode(pointer any) (Result, error) {
	data, err := json.Marshal(pointer, options)
	if err != nil {
		return Result{}, err
	}
	var walk walker
	if err := walk.visit(reflect.ValueOf(pointer), false); err != nil {
		return Result{}, err
	}
	if !walk.needsTypes {
		return Result{JSON: data}, nil
	}
	// Only the encoder knows the JSON pointer of a value.
	types := map[jsontext.Pointer]string{}
	recordType := json.MarshalToFunc(func(encoder *jsontext.Encoder, value any) error {
		v := reflect.ValueOf(value).Elem()
		name := getExactType(v)
		if kind, count := encoder.StackIndex(encoder.StackDepth()); name == "" || isOpaque(v.Type()) || kind == '{' && count%2 == 0 {
			return errors.ErrUnsupported // the default encoding applies
		}
		err := json.MarshalEncode(encoder, v.Convert(exactTypes[name]).Interface(), json.WithMarshalers(nil))
		types[encoder.StackPointer()] = name
		return err
	})
	if _, err := json.Marshal(pointer, options, json.WithMarshalers(recordType)); err != nil {
		return Result{}, err
	}
	encodedTypes, err := json.Marshal(types)
	return Result{data, encodedTypes}, err
}

// Decode stores the value of r in *pointer.
func (r Result) Decode(pointer any) error {
	if r.Types == nil {
		return json.Unmarshal(r.JSON, pointer, options, jsontext.AllowInvalidUTF8(true))
	}
	var types map[jsontext.Pointer]string
	if err := json.Unmarshal(r.Types, &types); err != nil {
		return err
	}
	restoreType := json.UnmarshalFromFunc(func(decoder *jsontext.Decoder, target *any) error {
		if kind := decoder.PeekKind(); kind != '"' && kind != '0' {
			return errors.ErrUnsupported
		}
		raw, err := decoder.ReadValue()
		if err != nil {
			return err
		}
		exact := exactTypes[types[decoder.StackPointer()]]
		if exact == nil {
			return json.Unmarshal(raw, target)
		}
		value := reflect.New(exact)
		err = json.Unmarshal(raw, value.Interface())
		*target = value.Elem().Interface()
		return err
	})
	return json.Unmarshal(r.JSON, pointer, options, json.WithUnmarshalers(restoreType))
}

var marshalerTypes = []reflect.Type{
	reflect.TypeFor[json.Marshaler](), reflect.TypeFor[json.MarshalerTo](), reflect.TypeFor[json.Unmarshaler](),
	reflect.TypeFor[encoding.TextMarshaler](),
}

// isOpaque reports whether a type has its own encoding, which is trusted.
func isOpaque(t reflect.Type) bool {
	return slices.ContainsFunc(marshalerTypes, reflect.PointerTo(t).Implements)
}

// isEncoded reports whether JSON holds a field, or the fields of an embedded struct.
func isEncoded(field reflect.StructField) bool {
	t := field.Type
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return field.IsExported() || field.Anonymous && t.Kind() == reflect.Struct
}

func isOmitted(field reflect.StructField) bool { return field.Tag.Get("json") == "-" }

// A walker searches a value for what JSON would drop or change.
type walker struct{ needsTypes bool }

func (w *walker) visit(v reflect.Value, inInterface bool) error {
	if !v.IsValid() || isOpaque(v.Type()) {
		return nil
	}
	if getExactType(v) != "" {
		w.needsTypes = w.needsTypes || inInterface
		return nil
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		return w.visit(v.Elem(), inInterface || v.Kind() == reflect.Interface)
	case reflect.Slice, reflect.Array, reflect.Map:
		for _, element := range v.Seq2() {
			if err := w.visit(element, inInterface); err != nil {
				return err
			}
		}
	case reflect.Struct:
		// The unexported fields of a protobuf message are caches.
		_, isProtobuf := reflect.PointerTo(v.Type()).MethodByName("ProtoReflect")
		for field, value := range v.Fields() {
			switch {
			case isOmitted(field):
			case isEncoded(field):
				if err := w.visit(value, inInterface); err != nil {
					return err
				}
			case !isProtobuf && !value.IsZero():
				return fmt.Errorf("the unexported field %s.%s would be lost: export it, or tag it `json:\"-\"`", v.Type(), field.Name)
			}
		}
	}
	return nil
}

// CheckType returns an error if no useful value of type t can be stored.
func CheckType(t reflect.Type) error { return checkType(t, map[reflect.Type]bool{}) }

func checkType(t reflect.Type, visited map[reflect.Type]bool) error {
	if visited[t] || isOpaque(t) {
		return nil
	}
	switch t.Kind() {
	case reflect.Chan, reflect.Func, reflect.Complex64, reflect.Complex128, reflect.UnsafePointer:
		return fmt.Errorf("JSON cannot hold a %s", t)
	case reflect.Interface:
		if t.NumMethod() > 0 && len(visited) == 0 {
			return fmt.Errorf("JSON cannot be decoded into the interface %s: return a concrete type", t)
		}
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		visited[t] = true
		return checkType(t.Elem(), visited)
	case reflect.Struct:
		visited[t] = true
		encodedCount, lostCount := 0, 0
		for field := range t.Fields() {
			switch {
			case isOmitted(field):
			case isEncoded(field):
				encodedCount++
				if err := checkType(field.Type, visited); err != nil && !field.Anonymous {
					return err
				}
			default:
				lostCount++
			}
		}
		if _, isProtobuf := reflect.PointerTo(t).MethodByName("ProtoReflect"); encodedCount == 0 && lostCount > 0 && !isProtobuf {
			return fmt.Errorf("%s has no exported field", t)
		}
	}
	return nil
}
